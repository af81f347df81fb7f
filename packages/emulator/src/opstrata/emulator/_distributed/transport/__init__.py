"""How ranks reach each other, on loopback."""
