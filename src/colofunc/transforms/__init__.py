"""The transforms. Each stands alone: none imports another, and the compiler names none."""
