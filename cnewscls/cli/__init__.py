"""One thin file a command. The only place that prints or exits."""
