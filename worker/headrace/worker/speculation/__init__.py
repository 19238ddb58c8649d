"""Drafts, and the steps that verify them."""
