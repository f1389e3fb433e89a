"""Sending notifications to the URLs of --notify, which are secrets."""
