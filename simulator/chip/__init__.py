"""What a program would cost on the chip: cycles, and bytes on every tile. All are estimates."""
