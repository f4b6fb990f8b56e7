//! Measures the prefix cache of any OpenAI-compatible server.
