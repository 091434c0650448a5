"""What only TRL's trainers need."""
