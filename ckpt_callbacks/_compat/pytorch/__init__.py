"""torch's private APIs, by the part of torch that they belong to."""
