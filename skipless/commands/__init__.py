"""What each public function does, from checking its input to writing its files."""
