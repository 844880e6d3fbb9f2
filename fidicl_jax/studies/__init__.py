"""What `fidicl study` is made of."""
