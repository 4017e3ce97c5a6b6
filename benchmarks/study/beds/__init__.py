"""Tasks on which a method's precondition holds. Each teaches its own starting model, and has a gate to check that."""
