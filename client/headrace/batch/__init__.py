"""Answers a file of requests in OpenAI's batch format, and resumes where it was stopped."""
