"""The search for anchor sizes that cover more boxes on a recipe's real grid."""
