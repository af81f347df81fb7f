"""Call the kernel for one case, and judge what it does."""
