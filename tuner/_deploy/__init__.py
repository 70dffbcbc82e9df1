"""What runs a result in production: the lookup rule, bundles and the C header."""
