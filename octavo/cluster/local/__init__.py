"""A private Ray on this machine."""
