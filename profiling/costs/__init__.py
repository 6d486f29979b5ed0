"""What each signature costs, from the measurements in a store. Needs no Django."""
