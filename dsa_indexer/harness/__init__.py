"""What replay and the gate watch a kernel with: guard bands, the sanitizer, and whom to blame for an error."""
