"""The web page. It writes configs, starts the command line and reads run folders, and imports no torch."""
