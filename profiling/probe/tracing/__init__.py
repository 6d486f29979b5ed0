"""Labels a forward pass, cuts it into units and signs them."""
