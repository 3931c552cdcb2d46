"""aginfer's daemon and commands.

The supported interface is the command line, the HTTP routes and the file formats. Every module here is internal.
"""
