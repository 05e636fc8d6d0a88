"""What any HTTP API needs: reading bodies, sending replies, and errors."""
