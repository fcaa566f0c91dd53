"""The gateway, through which programs that speak to providers themselves spend under a ceiling."""
