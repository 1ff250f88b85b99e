"""The state folder: runs, their journals, incidents and output."""
