"""What every kernel is made of: instructions, memory, collectives and arguments. They know of no operator."""
