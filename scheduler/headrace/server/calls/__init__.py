"""What gRPC and HTTP share: open calls, authentication, TLS, the record of calls, the drain."""
