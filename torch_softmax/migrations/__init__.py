"""Support for the files and objects that earlier releases saved."""
