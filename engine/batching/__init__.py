"""Running several requests as one, and one as several, where that provably changes no answer."""
