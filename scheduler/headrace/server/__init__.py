"""The API server: text in, text out. It also starts and watches the other two processes."""
