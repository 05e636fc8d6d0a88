"""Carries out step plans on a device."""
