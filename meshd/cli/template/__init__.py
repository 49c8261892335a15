"""The files that `meshd new` writes."""
