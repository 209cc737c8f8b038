"""What every op stands on: the native library, the choice of backend, registration with torch, and basic checks."""
