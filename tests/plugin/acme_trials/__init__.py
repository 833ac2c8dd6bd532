"""What a team adds to Seatrial from outside."""
