"""What every package needs and none owns. Import its modules by name: some of them need JAX."""
