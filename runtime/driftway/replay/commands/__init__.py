"""What workflow code asks for: recorded in a live turn, and matched against history on replay."""
