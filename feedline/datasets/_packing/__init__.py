"""Packs tokenised documents into rows of one length."""
