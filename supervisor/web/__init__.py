"""What the supervisor serves over TCP: health, metrics, status and the page."""
