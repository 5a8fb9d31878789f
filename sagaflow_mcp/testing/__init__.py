"""What users test their own tools and journals with."""
