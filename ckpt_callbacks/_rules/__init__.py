"""Plain evidence in, findings out. Nothing here touches a tensor."""
