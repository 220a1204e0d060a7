"""What each PTX instruction does. Importing a module adds its instructions to the table."""
