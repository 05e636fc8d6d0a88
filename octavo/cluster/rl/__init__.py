"""What a trainer has asked of a model: kept in one place, and followed by every replica."""
