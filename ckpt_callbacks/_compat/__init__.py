"""The only place that uses other libraries' private APIs, or that patches them."""
