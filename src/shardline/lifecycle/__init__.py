"""What happens around a training loop: start-up, the end of each step, stopping and failures."""
