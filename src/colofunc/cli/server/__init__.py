"""What `colofunc serve` runs. Only that command imports it, since it needs FastAPI and uvicorn."""
