"""The runtime's commands. They import heavy libraries late, so that --help is quick."""
