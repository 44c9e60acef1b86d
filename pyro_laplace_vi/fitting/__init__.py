"""`fit`: a start, a stopping rule and a result around the ordinary SVI step."""
