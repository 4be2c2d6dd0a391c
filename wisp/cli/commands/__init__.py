"""The commands that speak to a Runtime over HTTP, a file or folder for each noun."""
