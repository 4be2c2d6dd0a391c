"""HTTP/1.1 on h11 and anyio. Nothing here knows of Sessions, Runs, models or settings."""
