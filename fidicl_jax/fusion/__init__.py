"""The fusion methods and the engine that runs them."""
