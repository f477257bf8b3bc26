"""Requests to the Hugging Face Hub: retries, errors and memory."""
