"""Checks arguments, schedules tasks, delivers in order and keeps the position."""
