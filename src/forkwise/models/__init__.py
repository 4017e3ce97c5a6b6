"""Loading a model, and running it over prefix trees."""
