"""From run directories and policies to pages, figures, spreadsheets, videos and exports."""
