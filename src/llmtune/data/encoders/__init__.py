"""An encoder turns records into the examples of one kind of stage."""
