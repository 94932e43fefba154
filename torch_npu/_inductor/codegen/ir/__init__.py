"""The tile IR: its nodes, builders and analyses."""
