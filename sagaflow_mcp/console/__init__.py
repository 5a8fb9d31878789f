"""The web console and the JSON API: what a person sees and decides in a browser."""
